"""The programs that the router starts: the fork server, the downloader and the reaper."""
