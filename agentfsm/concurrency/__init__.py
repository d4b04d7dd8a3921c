"""asyncio, trio and threads behind one interface, a lock, and timers. Nothing here knows what a run is."""
