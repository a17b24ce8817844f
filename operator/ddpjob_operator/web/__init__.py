"""`ddpjob ui`: a web page that shows and steers jobs.

Its server runs on the user's own machine and calls the Python client, so it has only that user's rights.
"""
