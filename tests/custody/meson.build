custody_support = declare_dependency(
  link_with: static_library('custody', 'custody.c',
    include_directories: lib_includes,
    dependencies: behaviour_support),
  include_directories: lib_includes,
  dependencies: behaviour_support)

# All run at default settings, and on the kernel too, which checks what they expect. The kernel
# and verbs get only a sample of each table, unless asked. Over verbs the firewall is changed only
# in the lab, where suite two-hosts always runs.
foreach subject, lab_suite : {
  'accepted': 'verbs',
  'holders': 'verbs',
  'losses': 'two-hosts',
  'process': 'verbs',
  'unseen': 'verbs',
}
  program = executable('test_' + subject, 'test_@0@.c'.format(subject), dependencies: custody_support)
  sample = get_option('b_sanitize') == 'none' ? {} : {'TEST_SAMPLE': '1'}
  foreach name, details : {
    'tcp': [default_env['tcp'] + {'TEST_SAMPLE': '1'}, ['host']],
    'tcp-all': [default_env['tcp'], ['host', 'long']],
    'shm': [default_env['shm'] + sample, ['host']],
    'verbs': [default_env['verbs'] + {'TEST_SAMPLE': '1'}, [lab_suite]],
    'verbs-all': [default_env['verbs'], [lab_suite, 'long']],
  }
    test('custody-@0@-@1@'.format(subject, name), program,
      # The leak checker cannot follow a fork of a process with threads.
      env: details[0] + {'ASAN_OPTIONS': 'detect_leaks=0'},
      depends: librspreload,
      suite: details[1],
      timeout: name == 'verbs-all' ? 1800 : 400)
  endforeach
endforeach
