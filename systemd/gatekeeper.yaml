# The host's rules. After a change: systemctl reload gatekeeper
version: 1

launchers:
  - group: gatekeeper

# Nothing gets out until a rule allows it.
rules: []
