"""Building ahead of time: which ops are meant, building many, and what a wheel of them may claim."""
