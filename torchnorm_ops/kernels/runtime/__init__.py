"""What launching any kernel takes: the device, the launcher, and Triton's private APIs."""
