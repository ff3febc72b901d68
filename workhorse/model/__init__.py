"""The words that all parts share: errors, options, records, and values as people write them. There is no SQL here."""
