# The earlier releases, which are built from the history. A source archive has none.
git = find_program('git', required: false)
foreach release : ['a00dab7', 'd54f8a1']
  if git.found() and get_option('b_sanitize') == 'none' and run_command(
    git, 'cat-file', '-e', release + '^{commit}', check: false).returncode() == 0
    # The first to run builds it, which is far quicker on the host than in the lab.
    foreach transport, place : {'shm': 'host', 'verbs': 'two-hosts'}
      test('released-@0@-@1@'.format(release, transport), python,
        args: files('test_released.py'),
        env: test_env + {'TEST_TRANSPORT': transport, 'TEST_RELEASE': release},
        suite: [place, 'long'],
        timeout: 1800)
    endforeach
  endif
endforeach
