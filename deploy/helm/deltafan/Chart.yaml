apiVersion: v2
name: deltafan
description: A deltafan center, its relays, or both
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
