"""Settings, as plain validated data.

Each setting is defined once, in a small group: see `groups` and `deployment`. Its flag, its control in the
dashboard and its row in docs/settings.md all follow from that definition, by way of `catalog`.
"""
