"""The data side of `ddpjob.init`: chooses each step's samples, splits them over the ranks, and loads them."""
