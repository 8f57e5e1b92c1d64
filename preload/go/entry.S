/*
 * From a `syscall` instruction in Go's runtime to C, and back. As the instruction does, the stubs
 * may change rcx and r11, and they never touch Go's stack: it is tiny, or in an ending thread gone.
 */
#include <asm/errno.h>
#include <asm/unistd.h>
#include <linux/mman.h>

#include "go/calls.h"

#define CLONE_VM 0x100
#define MAP_FOR_STACK (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK)

/* In the order of struct go_registers. */
#define REGISTERS rax, rdi, rsi, rdx, r10, r8, r9, r12, r13, r11, rsp

.macro function name
	.globl \name
	.hidden \name
	.type \name, @function
\name:
.endm

/* See go_thread_pointer(). */
.macro find_thread otherwise
	cmpq $0, %fs:0
	je \otherwise
	mov go_thread@gottpoff(%rip), %rcx
.endm

	.text
function go_enter
	find_thread go_on
	/* A signal handler has interrupted us, and may not wait for what its own thread holds. */
	cmpb $0, %fs:THREAD_IS_BUSY(%rcx)
	jne go_on
	movb $1, %fs:THREAD_IS_BUSY(%rcx)
	.set offset, 0
	.irp register, REGISTERS
	mov %\register, %fs:offset(%rcx)
	.set offset, offset + 8
	.endr
	cmpq $0, %fs:THREAD_C_STACK(%rcx)
	je make_stack
serve:
	mov %fs:THREAD_C_STACK(%rcx), %rsp
	call go_serve
function go_resume
	mov go_thread@gottpoff(%rip), %rcx
	.set offset, 0
	.irp register, REGISTERS
	mov %fs:offset(%rcx), %\register
	.set offset, offset + 8
	.endr
	/* Go keeps zero in this one, and nothing in the others across these functions. */
	xorps %xmm15, %xmm15
end_busy:
	movb $0, %fs:THREAD_IS_BUSY(%rcx)
go_on:
	jmp *%r11

make_stack:
	mov $__NR_mmap, %eax
	xor %edi, %edi
	mov $C_STACK_BYTES, %esi
	mov $(PROT_READ | PROT_WRITE), %edx
	mov $MAP_FOR_STACK, %r10d
	mov $-1, %r8
	xor %r9d, %r9d
	syscall
	mov go_thread@gottpoff(%rip), %rcx
	test %rax, %rax
	js 1f
	add %rsi, %rax
	mov %rax, %fs:THREAD_C_STACK(%rcx)
	jmp serve
	/* The kernel must not get a call that may concern a lane. */
1:	movq $-ENOMEM, %fs:0(%rcx)
	addq $2, %fs:THREAD_SITE(%rcx)
	jmp go_resume

/* A child that shares our memory never returns from its last call, so the parent ends that. */
function go_enter_vfork
	mov %rdi, %rcx
	cmp $__NR_clone3, %eax
	jne 1f
	mov (%rdi), %rcx
1:	test $CLONE_VM, %ecx
	jz go_enter
	lea 2(%r11), %rbx
	syscall
	mov %rbx, %r11
	find_thread go_on
	movq $0, %fs:THREAD_SERVING(%rcx)
	jmp end_busy

/* It stands in a call of a Go function, which has arguments in rax and rcx, and none in these. */
function go_enter_all_threads_done
	mov %rax, %r12
	mov %rcx, %r13
	mov %r11, %r15
	mov $ALL_THREADS_DONE, %rax
	lea 1f(%rip), %r11
	jmp go_enter
1:	.byte 0x66, 0x90 /* a no-op as long as `syscall` */
	mov %r12, %rax
	mov %r13, %rcx
	jmp *%r15

	.section .note.GNU-stack, "", @progbits
