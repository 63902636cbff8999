"""The norms of images and videos. A *position* is a pixel or voxel, and a *plane* all those of a channel."""
