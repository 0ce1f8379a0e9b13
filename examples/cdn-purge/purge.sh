#!/bin/sh
# usage: purge.sh CACHE_DIRECTORY, with the path to purge on standard input
set -eu
cache=$1

if [ -n "${DELTAFAN_MISSED:-}" ]; then
    # Nobody can tell any more which pages the expired messages named.
    find "$cache" -type f -delete
    echo "flushed everything after $DELTAFAN_MISSED missed"
else
    # nginx names a cached page after the MD5 of its key.
    path=$(cat)
    rm -f "$cache/$(printf %s "$path" | md5sum | cut -c1-32)"
fi
