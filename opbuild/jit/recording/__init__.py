"""Keeps the recording: the file in which a job notes the ops that it loads."""
