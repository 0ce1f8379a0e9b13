apiVersion: v2
name: deltafan
description: A deltafan center, its relays, or both
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
