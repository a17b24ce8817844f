"""For a script that logs by itself: makes its trackers carry on in one run and one folder through all attempts."""
