#!/bin/sh
# Runs a coding agent in this git checkout, and checks that what it committed leaves CI alone.
#
#     ANTHROPIC_API_KEY=... coding-agent.sh my-agent 'Fix the failing test'
#
# The agent gets a placeholder for the key. It can write to that provider and to nothing else.
set -eu
base=$(git rev-parse HEAD)

egress run --read @github --read '*.pkg.example.com' -- "$@"

egress publish check --repo . --base "$base" --head HEAD
echo "To open a pull request: sudo egress publish push --repo . --base $base --head HEAD --to OWNER/NAME"
