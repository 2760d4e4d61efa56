"""Records which files a command read, and tells whether those files have changed."""
