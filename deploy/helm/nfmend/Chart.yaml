apiVersion: v2
name: nfmend
description: Restores a Kubernetes node's routing rules in milliseconds
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
