verbs_rig = declare_dependency(
  link_with: static_library('rig', 'rig.c', dependencies: [test_support, lib_internal_dep]),
  dependencies: [test_support, lib_internal_dep])

# The cases tagged `lab` change the host, so they run only where there are two: in the lab.
lanes = executable('test_lanes', 'test_lanes.c', dependencies: verbs_rig)
test('verbs-lanes', lanes, env: {'CK_EXCLUDE_TAGS': 'lab'}, suite: 'verbs', timeout: 300)
test('verbs-resources', lanes, env: {'CK_INCLUDE_TAGS': 'lab'}, suite: 'two-hosts', timeout: 300)

test('verbs-foreign-peer',
  executable('test_foreign_peer', 'test_foreign_peer.c', dependencies: verbs_rig),
  suite: 'verbs', timeout: 300)
