apiVersion: v2
name: egress
description: Confines the network of each pod in a labelled namespace
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.34.0-0"
