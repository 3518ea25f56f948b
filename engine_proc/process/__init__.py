"""The programs that the router starts: the fork server, downloader, compiler and reaper."""
