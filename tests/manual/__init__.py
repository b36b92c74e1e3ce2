"""The manual: its guides run, its generated pages are current, and its links lead somewhere."""
