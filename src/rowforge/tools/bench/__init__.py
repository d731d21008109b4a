"""Times rowforge beside its peers, each in a process of its own, in alternating rounds."""
