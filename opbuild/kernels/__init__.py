"""The two kernel libraries as torch sees them: bindings, tensor checks and threads."""
