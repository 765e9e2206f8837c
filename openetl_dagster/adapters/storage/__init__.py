"""The places where files are kept. The file source and the file target reach all of them through `ObjectStore`."""
