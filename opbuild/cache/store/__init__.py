"""Keeps entries, in one format for the wheel, prebuilt folders and the cache. docs/formats.md describes it."""
