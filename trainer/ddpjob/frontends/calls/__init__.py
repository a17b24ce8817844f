"""What the front ends for frameworks share. A call is one `train()` or `fit()`, whose loop belongs to the framework."""
