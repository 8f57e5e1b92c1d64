# The first stage runs where there may be no libc, and before a sanitizer has started.
loader_args = cc.get_supported_arguments('-fno-builtin', '-fno-tree-loop-distribute-patterns',
  '-fno-stack-protector', '-U_FORTIFY_SOURCE',
  '-mgeneral-regs-only', '-fcf-protection=return', '-fno-sanitize=all')

loader_lookup = static_library('lookup', 'lookup.c',
  include_directories: preload_includes,
  c_args: loader_args,
  override_options: ['b_sanitize=none'],
  gnu_symbol_visibility: 'hidden',
  pic: true)

# /etc/ld.so.preload serves programs of every class, so its line has $LIB, which each dynamic linker
# replaces with its own system's folder. Plain `lib` is for 32 bits only where lib64 is a folder.
fs = import('fs')
own_folders = ['lib64', 'lib' / host_machine.cpu_family() + '-linux-gnu']
other_folders = ['lib32', 'lib/i386-linux-gnu']
if fs.is_dir('/usr/lib64') and not fs.is_symlink('/usr/lib64')
  other_folders += 'lib'
else
  own_folders += 'lib'
endif

foreach folder : own_folders
  foreach name : ['librspreload.so'] + (get_option('b_sanitize') == 'none' ? ['librspreload-main.so'] : [])
    install_symlink(name,
      pointing_to: (folder.contains('/') ? '../..' : '..') / name,
      install_dir: private_libdir / folder)
  endforeach
endforeach

if host_machine.cpu_family() == 'x86_64' and not get_option('musl')
  custom_target(
    input: 'other_class.c',
    output: 'librspreload-32.so',
    command: [cc.cmd_array(), '-m32', '-O2', '-shared', '-fPIC', '-nostdlib', '-o', '@OUTPUT@', '@INPUT@'],
    install: true,
    install_dir: private_libdir)
  foreach folder : other_folders
    install_symlink('librspreload.so',
      pointing_to: (folder.contains('/') ? '../..' : '..') / 'librspreload-32.so',
      install_dir: private_libdir / folder)
  endforeach
endif
