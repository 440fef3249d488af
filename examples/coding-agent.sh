#!/bin/sh
# Runs a coding agent in this git checkout, and checks that what it committed leaves CI alone.
#
#     ANTHROPIC_API_KEY=... coding-agent.sh claude -p 'Fix the failing test'
#
# The agent gets a placeholder for that key, and no other. Unless the node's config allows more, it
# can write only to that provider. docs/coding-agents.md says how to use a subscription instead.
set -eu
base=$(git rev-parse HEAD)

egress run --credential ANTHROPIC_API_KEY --read @github --read '*.pkg.example.com' -- "$@"

egress publish check --repo . --base "$base" --head HEAD
echo "To open a pull request: sudo egress publish push --repo . --base $base --head HEAD --to OWNER/NAME"
