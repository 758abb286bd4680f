"""The Zarr store. It knows no format; docs/store.md describes what it writes."""
