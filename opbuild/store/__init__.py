"""One store format for the wheel, prebuilt folders and the cache. docs/store.md describes it."""
