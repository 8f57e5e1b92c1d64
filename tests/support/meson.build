# A Check program defines test_suite() and links this for its main().
test_support = declare_dependency(
  link_with: static_library('support', 'main.c', dependencies: check),
  include_directories: include_directories('..'),
  dependencies: [check, threads])

# Debian's own interpreter, not a version manager's shim, which takes seconds to start in the lab.
python = find_program('/usr/bin/python3', 'python3')

# A scripted test: test('name', python, args: files('test_name.py'), env: test_env, suite: ...)
test_env = {
  'PYTHONPATH': meson.project_source_root() / 'tests',
  'TEST_BUILD_DIR': meson.project_build_root(),
}

# What LD_PRELOAD must be. ASan's runtime has to come first. TSan's comes last, since it ignores
# the locks that are taken inside a call that it intercepts.
test_preload = meson.project_build_root() / 'preload/librspreload.so'
foreach sanitizer, library : {'address': 'libasan.so', 'thread': 'libtsan.so'}
  if get_option('b_sanitize').contains(sanitizer) and cc.get_id() == 'gcc'
    runtime = run_command(cc.cmd_array(), '-print-file-name=' + library, check: true).stdout().strip()
    if sanitizer == 'address'
      starter = shared_module('start_sanitizer', 'start_sanitizer.c', link_args: '-Wl,-z,initfirst')
      runtime += ' ' + starter.full_path()
    endif
    test_preload = ' '.join(sanitizer == 'address' ? [runtime, test_preload] : [test_preload, runtime])
    test_env += {'TEST_SANITIZER_RUNTIME': runtime, 'TEST_SANITIZED_PRELOAD': test_preload}
  endif
endforeach

# Connections on a lane (pair.h), and what a program needs around it to have them:
# test('name', program, env: lane_env['shm'], depends: librspreload, suite: 'host')
seeded_source = files('seeded.c')
firewall_source = files('firewall.c')
pair_support = declare_dependency(
  link_with: static_library('pair', 'pair.c', firewall_source, seeded_source, dependencies: check),
  dependencies: test_support)
lane_env = {'tcp': {'TEST_TRANSPORT': 'tcp'}}
foreach transport, options : {'shm': 'via=shm', 'verbs': 'via=verbs key=none'}
  lane_env += {transport: {
    'TEST_TRANSPORT': transport,
    'LD_PRELOAD': test_preload,
    'RSPRELOAD_RULES': 'auto any *:* after=0 timeout=10s ' + options,
  }}
endforeach

# The same with default settings, so that a lane comes only once a connection is busy.
default_env = {
  'tcp': lane_env['tcp'],
  'shm': lane_env['shm'] + {'RSPRELOAD_RULES': 'auto any *:*'},
  'verbs': lane_env['verbs'] + {'RSPRELOAD_RULES': 'auto any *:* via=verbs key=none'},
}
