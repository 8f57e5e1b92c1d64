javac = find_program('javac', required: false)
if javac.found()
  custom_target('java-echo',
    input: 'programs/Echo.java',
    output: 'Echo.class',
    command: [javac, '-d', '@OUTDIR@', '@INPUT@'],
    build_by_default: true)
endif

# Each scenario runs over shared memory here, and over verbs between two hosts. Emulation is slow,
# so only these few do that in every run.
in_every_lab_run = ['redis', 'iperf3']
quick = ['redis', 'iperf3', 'memcached']
others = [
  'routing', 'nginx', 'memcached', 'haproxy', 'postgresql', 'sockperf', 'curl', 'runtimes',
  'inheritors', 'mariadb', 'grpc',
]
# These need the packages of the group `services`, which CI does not install.
services = ['messaging', 'pgbouncer', 'proxies', 'rsync', 'unusual_runtimes', 'web_servers']
# A sanitizer's runtime can run neither under valgrind nor behind libfaketime.
if get_option('b_sanitize') == 'none'
  others += 'faketime'
  services += 'valgrind'
endif

foreach name : in_every_lab_run + others + services
  extra = name in services ? ['long', 'services'] : []
  script = files('test_@0@.py'.format(name))
  test('app-@0@-shm'.format(name.replace('_', '-')), python,
    args: script,
    env: test_env + {'TEST_TRANSPORT': 'shm'},
    suite: name in quick ? ['host', 'quick'] : ['host'] + extra,
    timeout: name in services ? 600 : 180)
  test('app-@0@-verbs'.format(name.replace('_', '-')), python,
    args: script,
    env: test_env + {'TEST_TRANSPORT': 'verbs'},
    suite: name in in_every_lab_run ? ['two-hosts'] : ['two-hosts', 'long'] + extra,
    timeout: 1500)
endforeach

test('app-cpython', python,
  args: files('test_cpython.py'),
  env: test_env,
  suite: ['host', 'long'],
  timeout: 1500)

test('app-cpython-verbs', python,
  args: [files('test_cpython.py'), '-k', 'socket', '-k', 'selectors', '-k', 'poll'],
  env: test_env + {'TEST_TRANSPORT': 'verbs'},
  suite: ['verbs', 'long'],
  timeout: 3000)

test('app-unnoticed', python,
  args: files('test_unnoticed.py'),
  env: test_env + {
    'LD_PRELOAD': test_preload,
    'RSPRELOAD_RULES': 'auto any *:* after=0',
    'ASAN_OPTIONS': 'detect_leaks=0',
  },
  suite: ['host', 'quick'])
