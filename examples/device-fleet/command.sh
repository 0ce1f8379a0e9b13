#!/bin/sh
# usage: command.sh DEVICE_DIRECTORY, with the command on standard input
# What it prints becomes the result of the ack; if it fails, the reason of the nack.
set -eu
cd "$1"

if [ -n "${DELTAFAN_MISSED:-}" ]; then
    echo "$DELTAFAN_MISSED expired unseen" | tee -a journal
    exit
fi

# The body picks a command, and is never run as one.
case $(cat) in
    report) echo "firmware $(cat shared/firmware), speed $(cat state/speed)" ;;
    flush) echo "valve opened" ;;
    # A failure would be retried, and hold back later commands until this one expires.
    *) echo "unknown command" ;;
esac | tee -a journal
