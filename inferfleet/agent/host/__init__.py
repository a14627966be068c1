"""Changes to the host itself: files, packages, the kernel, the deploy lock."""
