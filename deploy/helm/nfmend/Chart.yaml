apiVersion: v2
name: nfmend
description: Restores a Kubernetes node's routing rules in milliseconds
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
