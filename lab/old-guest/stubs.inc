/* A handler of sixteen bytes for each vector. Each pushes an error code if the processor has not, and the vector. */
	.balign 16
event_stubs:
	.set vector, 0
	.rept 256
	.if vector != 8 && (vector < 10 || vector > 14) && vector != 17
	push $0
	.endif
	push $vector
	jmp event
	.balign 16
	.set vector, vector + 1
	.endr
