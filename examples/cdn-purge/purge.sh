#!/bin/sh
# usage: purge.sh CACHE_DIRECTORY, with the paths to purge on standard input, one a line
set -eu
cd "$1"

if [ -n "${DELTAFAN_MISSED:-}" ]; then
    # Nobody can tell any more which pages the expired messages named.
    find . -type f -delete
    echo "flushed everything after $DELTAFAN_MISSED missed"
else
    # nginx names a cached page after the MD5 of its key. One process does the whole batch.
    exec perl -MDigest::MD5=md5_hex -lne 'unlink md5_hex($_) or $!{ENOENT} or die "$_: $!\n"'
fi
