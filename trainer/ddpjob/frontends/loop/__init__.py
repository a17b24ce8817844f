"""The loop behind `ddpjob.init`, where ddpjob owns the seeds, the order of the data and the wrapping."""
