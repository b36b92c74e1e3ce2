apiVersion: v2
name: nearmetal
description: Replicas of one pinned LLM environment, each in a VM, behind one Service
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
