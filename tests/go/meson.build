go = find_program('go', required: false)
if host_machine.cpu_family() != 'x86_64' or not go.found()
  subdir_done()
endif

foreach kind, cgo : {'dynamic': '1', 'static': '0'}
  custom_target('go-peer-' + kind,
    input: files('peer/main.go', 'peer/process.go'),
    output: 'peer-' + kind,
    env: {'CGO_ENABLED': cgo, 'CC': 'gcc', 'GOPROXY': 'off', 'GOCACHE': meson.current_build_dir() / 'cache'},
    command: [go, 'build', '-ldflags=-s -w', '-o', '@OUTPUT@', '@INPUT@'],
    build_by_default: true)
endforeach

test('go-programs', python,
  args: files('test_programs.py'),
  env: test_env,
  suite: ['host'],
  timeout: 300)

test('go-programs-verbs', python,
  args: [files('test_programs.py'), '-k', 'both_ends', '-k', 'peers', '-k', 'children', '-k', 'rights'],
  env: test_env + {'TEST_TRANSPORT': 'verbs'},
  suite: ['two-hosts', 'long'],
  timeout: 1500)

test('go-toolchains', python,
  args: files('test_toolchains.py'),
  env: test_env,
  suite: ['host', 'long', 'services'],
  timeout: 7200)

foreach transport, place : {'shm': 'host', 'verbs': 'two-hosts'}
  test('go-services-' + transport, python,
    args: files('test_services.py'),
    env: test_env + {'TEST_TRANSPORT': transport},
    suite: [place, 'long', 'services'],
    timeout: 1500)
endforeach
