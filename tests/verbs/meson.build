verbs_rig = declare_dependency(
  link_with: static_library('rig', 'rig.c', dependencies: [test_support, lib_internal_dep]),
  dependencies: [test_support, lib_internal_dep])

# The cases tagged `lab` change the host, so they run only where there are two: in the lab.
lanes = executable('test_lanes', 'test_lanes.c', dependencies: verbs_rig)
test('verbs-lanes', lanes, env: {'CK_EXCLUDE_TAGS': 'lab'}, suite: ['verbs', 'tsan'], timeout: 300)
test('verbs-resources', lanes, env: {'CK_INCLUDE_TAGS': 'lab'}, suite: 'two-hosts', timeout: 300)

test('verbs-foreign-peer',
  executable('test_foreign_peer', 'test_foreign_peer.c', dependencies: verbs_rig),
  suite: 'verbs', timeout: 300)

test('verbs-proof',
  executable('test_proof', 'test_proof.c', dependencies: [test_support, preload_internal_dep]),
  suite: ['host', 'quick'])

wrapped = []
foreach name : ['calloc', 'heap_take', 'mmap64', 'ibv_create_comp_channel', 'ibv_create_cq', 'ibv_alloc_pd',
    'ibv_create_qp', 'ibv_reg_mr', 'ibv_reg_mr_iova2']
  wrapped += '-Wl,--wrap=' + name
endforeach
pairing = executable('test_pairing', 'test_pairing.c', 'shortage.c',
  dependencies: [verbs_rig, preload_internal_dep],
  link_args: wrapped)
test('verbs-pairing', pairing, env: {'CK_EXCLUDE_TAGS': 'lab'}, suite: ['verbs', 'tsan'], timeout: 300)
test('verbs-silent-host', pairing, env: {'CK_INCLUDE_TAGS': 'lab'}, suite: 'two-hosts', timeout: 120)

strict_adapter = shared_module('strict_adapter', 'strict_adapter.c',
  dependencies: cc.find_library('dl', required: false),
  override_options: ['b_sanitize=none'])
strict_env = {
  'LD_PRELOAD': ' '.join([test_env.get('TEST_SANITIZER_RUNTIME', ''), strict_adapter.full_path()]),
}
test('verbs-adapters', executable('test_adapters', 'test_adapters.c', dependencies: verbs_rig),
  # A device that has gone keeps libibverbs' memory, and `ip` leaks its own.
  env: strict_env + {'ASAN_OPTIONS': 'detect_leaks=0'},
  depends: strict_adapter, suite: ['two-hosts', 'roce'], timeout: 120)
test('verbs-lanes-strict', lanes,
  env: strict_env + {'CK_RUN_CASE': 'streams'}, depends: strict_adapter,
  suite: ['two-hosts', 'roce'], timeout: 300)

# Each has a few cases in the usual run, and all of them in suite `long`.
foreach name, how : {
  'paths': [['roce'], ['Classes.test_either_rule_marks_both_directions', 'Paths.test_unequal_mtus']],
  'encryption': [['roce'], ['Encryption.test_esp_beside_an_unprotected_connection']],
  'probe': [[], ['Probe.test_a_good_path', 'Probe.test_a_wrong_key', 'Probe.test_no_rule']],
}
  script = files('test_@0@.py'.format(name))
  test('verbs-' + name, python, args: [script, how[1]], env: test_env,
    suite: ['two-hosts'] + how[0], timeout: 400)
  test('verbs-@0@-all'.format(name), python, args: script, env: test_env,
    suite: ['two-hosts', 'long'] + how[0], timeout: 900)
endforeach
test('verbs-two-ports', python, args: files('test_two_ports.py'), env: test_env,
  suite: ['two-hosts', 'long'], timeout: 900)
test('verbs-two-ports-100', python,
  args: [files('test_two_ports.py'), '-k', 'mid_stream'],
  env: test_env + {'TEST_LANE_FAILURES': '100'},
  suite: ['two-hosts', 'long'],
  timeout: 3000)
