"""`ddpjob ui`: a page for jobs, served on this machine by a client with the user's own rights."""
