"""Tests of `rspreload capture`."""
