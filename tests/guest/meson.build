guest_programs = {
  'threads': executable('test_threads', 'test_threads.c', dependencies: behaviour_support),
}
# The sanitizers replace malloc() and the clock themselves.
if get_option('b_sanitize') == 'none'
  guest_programs += {'replaced': executable('test_replaced', 'test_replaced.c',
    c_args: '-fno-builtin',
    export_dynamic: true,
    dependencies: behaviour_support)}
endif
foreach name, program : guest_programs
  foreach transport, env : default_env
    test('guest-@0@-@1@'.format(name, transport), program,
      env: env + (transport == 'verbs' ? {'TEST_SAMPLE': '1'} : {}),
      depends: librspreload,
      suite: transport == 'verbs' ? 'verbs' : 'host',
      timeout: 200)
  endforeach
endforeach

test('guest-budget',
  executable('test_budget', 'test_budget.c', dependencies: [test_support, lib_internal_dep]),
  suite: ['host', 'quick'])

owners = files('test_owners.py')
test('guest-owners', python, args: [owners, 'Owners'], env: test_env, suite: 'host', timeout: 120)
test('guest-vrf', python,
  args: [owners, '-k', 'in_a_vrf'],
  env: test_env,
  suite: ['two-hosts', 'long'],
  timeout: 300)
