"""Caches converted row groups for later epochs, in memory or on a local disk."""
