"""Lets the user's traced code fill arrays from `np.zeros` and convert with `np.asarray`."""
