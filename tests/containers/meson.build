# Each entry is NAME: the script, and the cases that run every time. All of them run in suite `long`.
container_tests = {
  'layouts': ['every_shape', 'overtakes', 'bridge_ipv6', 'pod_ipv4', 'redirect_ipv4', 'tproxy_ipv6'],
  'proof': ['Twins', 'Floor', 'keeps_addresses', 'relay', 'guesses', 'killed', 'stamp', 'without_one'],
  'life': ['true_reason', 'returns', 'killed', 'Doctor'],
  'spares': ['published', 'secret', 'backends'],
  'apps': ['redis_published_ipv4'],
}
foreach name, cases : container_tests
  script = files('test_@0@.py'.format(name))
  chosen = []
  foreach case : cases
    chosen += ['-k', case]
  endforeach
  test('containers-' + name, python, args: [script, chosen], env: test_env, suite: 'host', timeout: 300)
  test('containers-@0@-all'.format(name), python,
    args: script,
    env: test_env,
    suite: ['host', 'long'],
    timeout: 2000)
endforeach

# An image has no sanitizer's runtime.
if get_option('b_sanitize') == 'none'
  runtime = files('test_runtime.py')
  test('containers-crun', python, args: [runtime, '-k', 'redis'], env: test_env, suite: 'host', timeout: 200)
  test('containers-portable', python,
    args: [runtime, '-k', 'glibc'],
    env: test_env,
    suite: ['host', 'long'],
    timeout: 1500)
endif

test('containers-verbs', python,
  args: files('test_verbs.py'),
  env: test_env,
  suite: ['two-hosts', 'long'],
  timeout: 600)
