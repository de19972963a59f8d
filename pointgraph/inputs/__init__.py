"""What a call was given: the input forms, the clouds, and pairs of sources and targets."""
