"""Compares two graphs by their structure."""
