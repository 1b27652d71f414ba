"""Identifies the version of a source that a loader state was saved on."""
