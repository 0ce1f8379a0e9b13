#!/bin/sh
# usage: command.sh DEVICE_DIRECTORY, with the command on standard input
# What it prints is the output that `deltafan results` shows.
set -eu
cd "$1"

if [ -n "${DELTAFAN_MISSED:-}" ]; then
    echo "$DELTAFAN_MISSED expired unseen" | tee -a journal
    exit
fi

# The body picks a command, and is never run as one.
case $(cat) in
    report) echo "boot $(grep -c booted journal), firmware $(cat settings/firmware), speed $(cat settings/speed)" ;;
    flush) echo "valve opened" | tee -a journal ;;
    reboot)
        echo rebooting >>journal
        # Stands in for `reboot -f`: the agent dies before it learns how the command ended.
        kill -KILL "$(cat agent.pid)"
        ;;
    # A failure would be retried, and hold back later commands until this one expires.
    *) echo "unknown command" ;;
esac
