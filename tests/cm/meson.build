cm_test_deps = [lib_internal_dep, test_support]

foreach name, suites : {
  'connections': ['verbs', 'tsan'],
  'datagrams': ['verbs', 'roce', 'tsan'],
  'external_qp': ['verbs', 'roce'],
  'events': ['verbs'],
  'like_system': ['host', 'quick', 'verbs'],
  'devices': ['two-hosts'],
}
  program = executable('test_' + name, 'test_@0@.c'.format(name), dependencies: cm_test_deps)
  test('cm-' + name.replace('_', '-'), program, suite: suites, timeout: 300, is_parallel: name != 'devices')
endforeach

# Without a run path, so that the test chooses the library.
cm_daemon = executable('test_daemon', 'test_daemon.c',
  include_directories: public_includes,
  link_args: librdmacm.full_path(),
  link_depends: librdmacm,
  dependencies: [test_support, ibverbs])

foreach name, how : {'programs': ['Connections', []], 'roce-programs': ['BeyondIwarp', ['roce']]}
  test('cm-' + name, python, args: [files('test_programs.py'), how[0]], env: test_env,
    depends: [librdmacm, cm_daemon], suite: ['two-hosts'] + how[1], timeout: 600)
endforeach

# The stand-ins come first on the link line, so the real node and libibverbs are left out.
foreach name : ['kernel', 'acm']
  program = executable('test_' + name,
    'scripted/test_@0@.c'.format(name), 'scripted/kernel.c', 'scripted/verbs.c',
    dependencies: cm_test_deps)
  test('cm-scripted-' + name, program, suite: ['host', 'quick'])
endforeach
