/*
 * The processes whose lanes `compare` turns off and on, and how each was found. A second process,
 * the restorer, is told of each one before it is touched, and puts them back if we are killed.
 */
#pragma once

#include "command/order.h"

struct member {
	struct listed_process listed;
	bool belongs_off;	       /* as it was found, or as somebody has ordered since */
	bool is_switched;	       /* it has had our last order */
	struct order_mark mark;	       /* from before our first */
	uint64_t cpu, cpu_of_children; /* at the last reading */
};

struct tree {
	unsigned long long began; /* in the clock ticks of a process's start */
	struct member *members;
	size_t count;
	bool is_off; /* our last order */
	bool is_overruled;
	uint64_t cpu, cpu_of_ended;
	pid_t restorer;
	int to_restorer;
};

/* These say what is wrong, and then return false. */
bool tree_take(struct tree *tree, pid_t root);
/* It also fails if somebody else has given an order meanwhile, which then stands. */
bool tree_switch(struct tree *tree, bool off);
bool tree_give_back(struct tree *tree);

/* A running total in nanoseconds, with all threads and with the children that have ended. */
uint64_t tree_cpu(struct tree *tree);
